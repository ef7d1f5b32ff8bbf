from vlnse_export.cli import main

main()
