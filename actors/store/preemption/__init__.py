"""Preemption: choosing the jobs to stop for more urgent ones, and passing on their slots.

A victim is a job that is stopped, and its heir is the job that is to have its slot. Begin with
`victims.py`, and then `hand_over.py`.
"""
