"""Two 24 GB cards for a machine that has none. See docs/gpus.md.

A CUDA build of torch runs on the library in stub/, whose cards have the host's memory and can launch nothing. This
package gives torch the CPU's kernels in place of CUDA's. All the rest is torch's own: device indices, the caching
allocator, autocast, generators, autograd's threads, the choice of an attention kernel, and ProcessGroupNCCL.
"""

import os

ACTIVE = "FAKE_GPUS" in os.environ
