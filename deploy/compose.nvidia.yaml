# Gives the worker and the head this PC's first NVIDIA card. It needs the NVIDIA Container Toolkit.
x-gpu: &gpu
  image: strata:nvidia
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, device_ids: ["0"], capabilities: [gpu]}

services:
  worker: *gpu
  main: *gpu
