# GDRCopy's double, which reaches device memory through the CUDA double.

DOUBLES += build/doubles/libgdrapi.so.2

build/doubles/libgdrapi.so.2: tests/doubles/gdrcopy/gdrapi.c $(DOUBLE_CONTROL)
	@mkdir -p $(@D)
	$(DOUBLE_CC) -Wl,-soname,libgdrapi.so.2 $(filter-out %.h,$^) -ldl -o $@
