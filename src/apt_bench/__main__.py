from apt_bench.cli import main

main()
