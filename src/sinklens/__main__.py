from sinklens.cli import main

main()
