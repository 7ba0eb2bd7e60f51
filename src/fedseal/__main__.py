from fedseal.cli import main

main()
