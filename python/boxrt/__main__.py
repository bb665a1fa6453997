from boxrt.cli import main

main()
