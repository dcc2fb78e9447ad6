# GNU make reads GNUmakefile and never gets here. This forwards from any other make.
.POSIX:

build:
	@gmake $@

.DEFAULT:
	@gmake $@
