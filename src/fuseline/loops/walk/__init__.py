"""The walk over a region's source. Each class extends the one before: context, call-outs, attributes, and so on."""
