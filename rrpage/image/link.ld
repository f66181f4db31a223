/* One flat, read-only image at the address that src/layout.rs gives. */
ENTRY(rr_entry)
SECTIONS {
    . = 0x551000000000;
    .image : {
        KEEP(*(.rr.entry))
        . = ALIGN(0x1000);
        KEEP(*(.rr.page))
        /* The supervisor writes shortcuts into the rest of this page once a trace has ended. */
        ASSERT(ABSOLUTE(.) <= 0x551000001100, "rrpage has outgrown its part of the RR page");
        . = ALIGN(0x1000);
        KEEP(*(.rr.text))
        *(.text .text.*)
        *(.rodata .rodata.* .data.rel.ro .data.rel.ro.* .got .got.*)
    }
    .writable : { *(.data .data.* .bss .bss.*) }
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.* .comment) }
}
ASSERT(SIZEOF(.writable) == 0, "rrpage cannot have mutable statics: its image is read-only")
ASSERT(SIZEOF(.image) <= 0x100000, "rrpage has outgrown layout::IMAGE")
