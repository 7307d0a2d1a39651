from gpt_static.cli.main import main

main()
