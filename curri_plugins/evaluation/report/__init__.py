"""From the files of one or more runs to one page. It needs no torch."""
