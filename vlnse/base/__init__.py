"""What every part needs: errors, files, the machine and the terminal."""
