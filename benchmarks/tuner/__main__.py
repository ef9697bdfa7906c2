from benchmarks.tuner.judge import main

main()
