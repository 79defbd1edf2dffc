"""Reading and writing through slices, masks and index arrays."""
