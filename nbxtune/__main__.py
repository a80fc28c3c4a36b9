from nbxtune.cli.app import main

main()
