"""One module for each rule: its `cure` function turns the facts of a finding into exact edits.

C++ calls it by name, through FindCure in bindings/guard/cures.h.
"""
