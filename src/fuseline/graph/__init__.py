"""From a log of operations to a plan of fused kernels. Nothing here touches a device."""
