"""AWS Neuron memory, through libnrt."""
