"""From a kernel's spec to source text: templates build the loop IR, and printers write it out."""
