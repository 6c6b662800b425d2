"""The device mesh, the table of axes and the collectives that follow from it."""
