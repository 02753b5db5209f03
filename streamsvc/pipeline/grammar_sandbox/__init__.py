"""Compiles and tries each new grammar in a process of its own, before its request is accepted.

A schema can overflow llguidance's stack, or take it minutes and gigabytes. Here that costs one short-lived
process, and the request gets a 400. An engine sees only the grammars that have passed.

    sandbox      is what the pipeline calls. It caches results, and limits how many processes run.
    fork_server  is a process that holds the vocabulary, and forks once for each grammar
    trial        is what a forked process does
"""
