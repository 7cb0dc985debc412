# make doubles: stand-ins for the accelerators' libraries, in build/doubles.
# Each vendor's build.mk adds its libraries to DOUBLES.

DOUBLE_CC = $(CC) -shared -fPIC -O1 -g -Wall -Wextra -Werror -pthread -Wl,-Bsymbolic -Itests/doubles
DOUBLE_CONTROL := tests/doubles/control.c tests/doubles/control.h
DOUBLES :=

include $(wildcard tests/doubles/*/build.mk)

doubles: $(DOUBLES)
