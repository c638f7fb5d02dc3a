"""Run a loop's fused body: inside one kernel where that can be done, and else in the virtual machine."""
