"""`transduct bench`, which times our losses beside other ways to do the same step.

A *workload* is a batch's shapes. A *contender* is one timed way to do a step on it: ours, or a
*peer*, which is another library's. A *yardstick* is a simple operation, such as a copy or a matrix
product, in units of which the times are also given. `command.py` is the entry point.
"""
