# Gives the worker and the head this PC's Intel GPU. RENDER_GID is `stat -c %g /dev/dri/renderD128`.
x-gpu: &gpu
  image: strata:intel
  devices: ["/dev/dri:/dev/dri"]
  group_add: ["${RENDER_GID:?set the id of the group that owns /dev/dri/renderD128}"]

services:
  worker: *gpu
  main: *gpu
