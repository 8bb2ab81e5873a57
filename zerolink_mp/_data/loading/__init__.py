"""The workers of ``mp.DataLoader``.

        torch's iterator                                          torch's worker loop
               |                 a queue of tasks                          |
    team.py: a seat for each  ----------------------->  shift.py: one process's time in a seat
    worker id, which outlasts <-----------------------
    the processes in it          a queue of replies

Each reply carries what a successor would need in order to go on from there. The seat keeps that (`history.py`), and the
tasks that have no reply yet. After a death it hands both to a new process.
"""
