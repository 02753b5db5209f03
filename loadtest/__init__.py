"""The load tester, with benchmarks, fault runs and the model check beneath it. None of it is installed.

Start at `__main__.py`. A load test goes through these modules in order:

    rounds       runs each load on each server
    load         sends the conversations of `workloads` through `drivers`, with a `transcript` of each request
    summary      reduces one run's transcripts to the structs of `results`, which are what is saved
    measures     takes medians and ratios over the rounds
    report       shows them, as `tables` and a `plot`

`servers`, `scripted` and `pace` give the benchmarks and fault runs a server to measure.
"""
