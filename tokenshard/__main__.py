from tokenshard.cli import main

main()
