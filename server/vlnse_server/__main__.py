from vlnse_server.cli import main

main()
