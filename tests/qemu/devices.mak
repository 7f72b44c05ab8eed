# The devices of the emulated host, of the test servers, and of doctor's check. Leaving out the rest shortens the build.
CONFIG_Q35=y
CONFIG_HPET=y
CONFIG_ISA_DEBUG=y
CONFIG_VIRTIO_PCI=y
CONFIG_VIRTIO_BLK=y
CONFIG_VIRTIO_NET=y
CONFIG_VIRTIO_SERIAL=y
