"""Print the instruction mix, traffic, bank conflicts and occupancy of three kernels. It needs cuobjdump."""

import rich

from devtools.machine_code import machine_code_table

if __name__ == "__main__":
    rich.print(machine_code_table())
