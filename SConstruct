"""`scons graph=NAME` builds and seals a graph; `scons -h` lists the other arguments."""

from SCons.Script import ARGLIST

from npuseal.scons import configure

configure(ARGLIST)
