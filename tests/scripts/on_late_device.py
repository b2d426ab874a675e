"""Runs the script that its first argument names on the double of a GPU."""

import runpy
import sys

import late

late.install()
late.GPU.limit = 900  # a whole step of a real model may be queued
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
