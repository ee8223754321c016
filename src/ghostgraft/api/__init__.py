"""The Python API. The command line is a thin layer over it.

torch and Ray take seconds to import, so each function imports them only after it has validated its arguments.
"""
