from npuseal.cli import main

main()
