//! What each argument of a syscall is, and which memory the kernel writes through it.

/// Numbers in variants are argument positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Param {
    /// A descriptor, or `AT_FDCWD`.
    Fd,
    Int,
    Unsigned,
    Long,
    Size,
    /// 32 bits of flags.
    Flags,
    /// Permission bits.
    Mode,
    Signal,
    /// Selects one of the row's named cases.
    Command,
    /// 64 bits that may be an address. The kernel writes nothing there.
    Pointer,
    /// The address of a string.
    Text,
    /// An array of strings that a null pointer ends.
    Texts,
    /// What the kernel reads: a header, then as many bytes as the next argument says.
    Given {
        header: u8,
    },
    /// Bytes that go to a descriptor.
    Sent,
    /// An array of `iovec`s that go to a descriptor. The next argument counts them.
    SentVectors,
    /// A `msghdr` whose data goes to a descriptor.
    SentMessage,
    Out(Output),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    Buffer(Room, Filled),
    /// An array of `iovec`s that receive as many bytes as the call returns. The next argument
    /// counts them.
    Vectors,
    /// The same, but the data may go either way, so the buffers stay in place: `vmsplice`.
    SplicedVectors,
    /// A `msghdr` to receive into.
    Message,
    /// An array of `mmsghdr`s to receive into. The next argument counts them.
    Messages,
    /// A 16-byte structure with a buffer's address and 32-bit length at these offsets. Both stay in
    /// place, so the call must never wait.
    Indirect {
        address: u8,
        length: u8,
    },
}

/// The most that the kernel can write to a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    Fixed(u16),
    /// A header, then as many units as an argument says.
    Counted {
        arg: u8,
        unit: u8,
        header: u8,
    },
    /// A header, then as many units as the 32-bit field at this offset of it says.
    SelfCounted {
        offset: u8,
        unit: u8,
        header: u8,
    },
    /// As many units as the 32-bit integer that an argument points to says.
    Pointed {
        arg: u8,
        unit: u8,
    },
    /// As many bits as an argument says, in whole words.
    Bits(u8),
    /// One byte for each page of the length in an argument.
    Pages(u8),
    /// The size that an `ioctl` request encodes.
    Declared,
}

/// How much of its room the kernel writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filled {
    /// All, if the call succeeds.
    All,
    /// All, if the result is above zero.
    AllIfPositive,
    /// The header, and as many units as the call returns.
    Returned,
    /// If the call succeeds, as many bytes as the integer that gave the room then says.
    Reported,
    /// It may read the buffer, and may write any part, whatever the result.
    Edited,
    /// The same, but the call does not fail if the buffer is read-only.
    EditedIfWritable,
}

const fn buffer(room: Room, filled: Filled) -> Param {
    Param::Out(Output::Buffer(room, filled))
}

/// A structure that a successful call fills.
pub const fn out(size: usize) -> Param {
    buffer(Room::Fixed(size as u16), Filled::All)
}

/// A structure that is filled when the call returns more than zero.
pub const fn out_if_positive(size: usize) -> Param {
    buffer(Room::Fixed(size as u16), Filled::AllIfPositive)
}

/// A structure that the kernel reads too, or writes in part, or writes even on failure. This is
/// the safe choice when in doubt.
pub const fn edit(size: usize) -> Param {
    edit_in(Room::Fixed(size as u16))
}

pub const fn edit_in(room: Room) -> Param {
    buffer(room, Filled::Edited)
}

/// A buffer whose size is in argument `arg`, filled with as many bytes as the call returns.
pub const fn bytes(arg: u8) -> Param {
    returned(array(arg, 1))
}

pub const fn returned(room: Room) -> Param {
    buffer(room, Filled::Returned)
}

pub const fn array(arg: u8, unit: usize) -> Room {
    Room::Counted { arg, unit: unit as u8, header: 0 }
}

/// A socket address whose length argument `arg` points to.
pub const fn socket_address(arg: u8) -> Param {
    buffer(Room::Pointed { arg, unit: 1 }, Filled::Reported)
}

pub const GIVEN: Param = Param::Given { header: 0 };
/// An array of `mmsghdr`s whose data goes to a descriptor. The kernel writes each `msg_len`.
pub const SENT_MESSAGES: Param = edit_in(array(2, 64));
pub const INT: Param = out(4);
pub const LONG: Param = out(8);
/// A length that says how much room there is, and then how much was needed.
pub const LENGTH: Param = edit(4);
pub const TIME: Param = out(16);
/// A timeout that the kernel counts down.
pub const TIME_LEFT: Param = buffer(Room::Fixed(16), Filled::EditedIfWritable);
pub const VECTORS: Param = Param::Out(Output::Vectors);
