# libnrt with both forms of dma-buf export, with the first only, and with no optional symbol.
# The last build also lacks a required one.
NEURON_DOUBLES := build/doubles/libnrt.so.1 \
	$(patsubst %,build/doubles/neuron-%/libnrt.so.1,dmabuf-v1 no-dmabuf incomplete)
DOUBLES += $(NEURON_DOUBLES)

build/doubles/libnrt.so.1: NEURON_FLAGS := -DDMABUF_FORMS=2
build/doubles/neuron-dmabuf-v1/libnrt.so.1: NEURON_FLAGS := -DDMABUF_FORMS=1
build/doubles/neuron-no-dmabuf/libnrt.so.1: NEURON_FLAGS := -DDMABUF_FORMS=0
build/doubles/neuron-incomplete/libnrt.so.1: NEURON_FLAGS := -DDMABUF_FORMS=0 -DINCOMPLETE

$(NEURON_DOUBLES): $(wildcard tests/doubles/neuron/*) $(DOUBLE_CONTROL)
	mkdir -p $(@D)
	$(DOUBLE_CC) $(NEURON_FLAGS) -Wl,-soname,libnrt.so.1 -o $@ $(filter %.c,$^)
