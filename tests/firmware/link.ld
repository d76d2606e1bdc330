/* The linker refuses an image that does not fit. The stack lies below the data, so an overflow faults. */
MEMORY {
    CODE (rx) : ORIGIN = 0x00000000, LENGTH = 64K
    RAM (rw)  : ORIGIN = 0x20000000, LENGTH = 64K
}
ENTRY(reset)
SECTIONS {
    .text : {
        LONG(stack_top) LONG(reset | 1) LONG(fault | 1) LONG(fault | 1)
        *(.text*) *(.rodata*)
    } > CODE
    .stack (NOLOAD) : { stack_bottom = .; . += 8K; stack_top = .; } > RAM
    .bss (NOLOAD) : { *(.bss*) *(.uninit*) } > RAM
    .data : { *(.data*) } > RAM
    ASSERT(SIZEOF(.data) == 0, "nothing copies initialised data to RAM")
    /DISCARD/ : { *(.ARM.exidx*) }
}
