from prefixwatch._cli.main import main

main()
