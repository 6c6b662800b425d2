"""How jaxlm 0.1 made tokens of raw files, faults and all, so that the work that it began goes on with the same data.

Never mend anything here. It is imported only for such work.
"""
