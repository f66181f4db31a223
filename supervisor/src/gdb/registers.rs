//! The registers that a client sees: one table gives their description and their values.

use std::fmt::Write;
use std::mem::offset_of;

use trace_format::{Cpu, Registers};
use zerocopy::IntoBytes;

// The numbers of the registers that a stop reply carries.
pub const RBP: usize = 6;
pub const RSP: usize = 7;
pub const RIP: usize = 16;

/// How many registers gdb expects of any x86-64 Linux process. They come first in the table.
pub const BASELINE_COUNT: usize = 60;

// Offsets in the legacy region and header of an `xsave` area.
const X87_STATUS: usize = 2;
const X87_TAGS: usize = 4;
const MXCSR: usize = 24;
const X87_STACK: usize = 32;
const XMM: usize = 160;
const XSTATE_BV: usize = 512;

// Bits of XCR0.
const X87_AND_SSE: u8 = 0b11;
const AVX: u8 = 2;
const OPMASK: u8 = 5;
const ZMM_HIGH_HALVES: u8 = 6;
const ZMM_16_TO_31: u8 = 7;

/// The vector type that gdb expects of an `xmm` register.
const VECTOR_TYPES: &str = concat!(
    r#"<vector id="v4f" type="ieee_single" count="4"/><vector id="v2d" type="ieee_double" count="2"/>"#,
    r#"<vector id="v16i8" type="int8" count="16"/><vector id="v8i16" type="int16" count="8"/>"#,
    r#"<vector id="v4i32" type="int32" count="4"/><vector id="v2i64" type="int64" count="2"/>"#,
    r#"<vector id="v2ui128" type="uint128" count="2"/><union id="vec128">"#,
    r#"<field name="v4_float" type="v4f"/><field name="v2_double" type="v2d"/>"#,
    r#"<field name="v16_int8" type="v16i8"/><field name="v8_int16" type="v8i16"/>"#,
    r#"<field name="v4_int32" type="v4i32"/><field name="v2_int64" type="v2i64"/>"#,
    r#"<field name="uint128" type="uint128"/></union>"#,
);
/// The names of each bit, from the lowest; `-` for one that has none.
const EFLAGS_BITS: &str = "CF - PF - AF - ZF SF TF IF DF OF - - NT - RF VM AC VIF VIP ID";
const MXCSR_BITS: &str = "IE DE ZE OE UE PE DAZ IM DM ZM OM UM PM - - FZ";

/// A register's place in the table, by which the protocol names it.
#[derive(Clone, Copy, Debug)]
pub struct RegisterNumber(pub usize);

/// Where a register's value is kept.
#[derive(Clone, Copy)]
enum Source {
    General(usize),
    /// This many bytes of the legacy region, widened with zeros.
    Legacy {
        offset: usize,
        length: usize,
    },
    X87Tags,
    /// Zero unless the area's header lists the component.
    Component {
        bit: u8,
        offset: usize,
    },
}

struct Register {
    feature: &'static str,
    name: String,
    size: usize,
    kind: &'static str,
    source: Source,
}

pub struct RegisterTable(Vec<Register>);

macro_rules! general {
    ($($name:ident)*) => { [$((stringify!($name), Source::General(offset_of!(Registers, $name)))),*] };
}

impl RegisterTable {
    /// The table has the registers that both CPUs have. Values arrive in the layout of `this` CPU.
    pub fn new(recorded: &Cpu, this: &Cpu) -> Self {
        let mut table = Self(Vec::new());
        table.add_general();
        table.add_x87();
        let xmm = |n: usize| Source::Legacy { offset: XMM + 16 * n, length: 16 };
        table.add("sse", 16, "vec128", (0..16).map(|n| (format!("xmm{n}"), xmm(n))));
        table.add("sse", 4, "mxcsr", [("mxcsr", Source::Legacy { offset: MXCSR, length: 4 })]);
        table.add("linux", 8, "int", general!(orig_rax));
        table.add("segments", 8, "int", general!(fs_base gs_base));
        table.add_wide_vectors(|bit| {
            let component = this.xsave_components.iter().find(|component| component.bit == bit)?;
            (recorded.xcr0 >> bit & 1 != 0).then_some(component.offset as usize)
        });
        table
    }

    fn add(
        &mut self,
        feature: &'static str,
        size: usize,
        kind: &'static str,
        registers: impl IntoIterator<Item = (impl Into<String>, Source)>,
    ) {
        for (name, source) in registers {
            self.0.push(Register { feature, name: name.into(), size, kind, source });
        }
    }

    fn add_general(&mut self) {
        self.add("core", 8, "int64", general!(rax rbx rcx rdx rsi rdi));
        self.add("core", 8, "data_ptr", general!(rbp rsp));
        self.add("core", 8, "int64", general!(r8 r9 r10 r11 r12 r13 r14 r15));
        self.add("core", 8, "code_ptr", general!(rip));
        self.add("core", 4, "eflags", general!(eflags));
        self.add("core", 4, "int32", general!(cs ss ds es fs gs));
    }

    fn add_x87(&mut self) {
        let legacy = |offset, length| Source::Legacy { offset, length };
        let stack = (0..8).map(|n| (format!("st{n}"), legacy(X87_STACK + 16 * n, 10)));
        self.add("core", 10, "i387_ext", stack);
        let control = [
            ("fctrl", legacy(0, 2)),
            ("fstat", legacy(X87_STATUS, 2)),
            ("ftag", Source::X87Tags),
            ("fiseg", legacy(12, 4)),
            ("fioff", legacy(8, 4)),
            ("foseg", legacy(20, 4)),
            ("fooff", legacy(16, 4)),
            ("fop", legacy(6, 2)),
        ];
        self.add("core", 4, "int", control);
    }

    fn add_wide_vectors(&mut self, offset_of: impl Fn(u8) -> Option<usize>) {
        let at = |bit, offset| Source::Component { bit, offset };
        let Some(avx) = offset_of(AVX) else { return };
        let upper = (0..16).map(|n| (format!("ymm{n}h"), at(AVX, avx + 16 * n)));
        self.add("avx", 16, "uint128", upper);

        let [Some(masks), Some(halves), Some(whole)] =
            [OPMASK, ZMM_HIGH_HALVES, ZMM_16_TO_31].map(offset_of)
        else {
            return;
        };
        let part = |n: usize, within: usize| at(ZMM_16_TO_31, whole + 64 * (n - 16) + within);
        let half =
            |n: usize| if n < 16 { at(ZMM_HIGH_HALVES, halves + 32 * n) } else { part(n, 32) };
        let mask = |n: usize| at(OPMASK, masks + 8 * n);
        self.add("avx512", 16, "vec128", (16..32).map(|n| (format!("xmm{n}"), part(n, 0))));
        self.add("avx512", 16, "uint128", (16..32).map(|n| (format!("ymm{n}h"), part(n, 16))));
        self.add("avx512", 8, "uint64", (0..8).map(|n| (format!("k{n}"), mask(n))));
        self.add("avx512", 32, "v2ui128", (0..32).map(|n| (format!("zmm{n}h"), half(n))));
    }

    /// A file of the target description. Delve needs a file for each feature. gdb gets them `inline`,
    /// since it would drop a Ctrl-C that came while it fetched one, and the description with it.
    pub fn description(&self, file: &str, inline: bool) -> Option<String> {
        const HEADER: &str = r#"<?xml version="1.0"?>"#;
        if file != "target.xml" {
            return Some(format!("{HEADER}{}", self.feature(file.strip_suffix(".xml")?)?));
        }
        let features = self.0.chunk_by(|a, b| a.feature == b.feature).map(|it| match inline {
            true => self.feature(it[0].feature),
            false => Some(format!(r#"<xi:include href="{}.xml"/>"#, it[0].feature)),
        });
        Some(format!(
            "{HEADER}<!DOCTYPE target SYSTEM \"gdb-target.dtd\"><target>\
             <architecture>i386:x86-64</architecture><osabi>GNU/Linux</osabi>{}</target>",
            features.collect::<Option<String>>()?
        ))
    }

    fn feature(&self, feature: &str) -> Option<String> {
        let first = self.0.iter().position(|register| register.feature == feature)?;
        let mut xml = format!(r#"<feature name="org.gnu.gdb.i386.{feature}">"#);
        match feature {
            "core" => xml += &flags_type("eflags", EFLAGS_BITS),
            "sse" => xml += &(flags_type("mxcsr", MXCSR_BITS) + VECTOR_TYPES),
            "avx512" => xml += VECTOR_TYPES,
            _ => {}
        }
        let registers = self.0.iter().enumerate().skip(first);
        for (number, register) in registers.take_while(|(_, it)| it.feature == feature) {
            let (name, bits, kind) = (&register.name, 8 * register.size, register.kind);
            write!(xml, r#"<reg name="{name}" bitsize="{bits}" type="{kind}" regnum="{number}"/>"#)
                .ok()?;
        }
        Some(xml + "</feature>")
    }

    /// Cuts up the values of the first registers, which come one after another.
    pub fn split<'a>(&self, mut bytes: &'a [u8]) -> Vec<(RegisterNumber, &'a [u8])> {
        let values = self.0.iter().map_while(|register| bytes.split_off(..register.size));
        (0..).map(RegisterNumber).zip(values).collect()
    }

    /// The inverse of [`Self::values`], for one register. The x87 tags stay as they are.
    pub fn set(
        &self,
        number: usize,
        value: &[u8],
        general: &mut Registers,
        area: &mut [u8],
    ) -> Option<()> {
        let register = self.0.get(number).filter(|register| register.size == value.len())?;
        let (offset, length, components) = match register.source {
            Source::General(offset) => {
                general
                    .as_mut_bytes()
                    .get_mut(offset..offset + value.len())?
                    .copy_from_slice(value);
                return Some(());
            }
            Source::X87Tags => return Some(()),
            Source::Legacy { offset, length } => (offset, length, X87_AND_SSE),
            Source::Component { bit, offset } => (offset, value.len(), 1 << bit),
        };
        area.get_mut(offset..offset + length)?.copy_from_slice(value.get(..length)?);
        *area.get_mut(XSTATE_BV)? |= components;
        Some(())
    }

    /// The value of each register, in order.
    pub fn values(&self, general: &Registers, area: &[u8]) -> Vec<Vec<u8>> {
        let present = u64::from_le_bytes(field(area, XSTATE_BV));
        let tags = x87_tags(area).to_le_bytes();
        let value = |register: &Register| {
            let bytes = match register.source {
                Source::General(offset) => general.as_bytes().get(offset..),
                Source::Legacy { offset, length } => area.get(offset..offset + length),
                Source::X87Tags => Some(&tags[..]),
                Source::Component { bit, offset } => {
                    area.get(offset..).filter(|_| present >> bit & 1 != 0)
                }
            };
            bytes
                .into_iter()
                .flatten()
                .copied()
                .chain(std::iter::repeat(0))
                .take(register.size)
                .collect()
        };
        self.0.iter().map(value).collect()
    }
}

fn flags_type(id: &str, bits: &str) -> String {
    let named = bits.split(' ').enumerate().filter(|(_, name)| *name != "-");
    let fields =
        named.map(|(bit, name)| format!(r#"<field name="{name}" start="{bit}" end="{bit}"/>"#));
    format!(r#"<flags id="{id}" size="4">{}</flags>"#, fields.collect::<String>())
}

fn field<const N: usize>(area: &[u8], offset: usize) -> [u8; N] {
    area.get(offset..).and_then(|rest| rest.first_chunk()).copied().unwrap_or([0; N])
}

/// The tag word of `fsave`, which gdb shows. `fxsave` keeps only whether each register is in use.
fn x87_tags(area: &[u8]) -> u16 {
    let [valid, zero, special, empty] = [0, 1, 2, 3];
    let top = usize::from(u16::from_le_bytes(field(area, X87_STATUS)) >> 11 & 7);
    let [in_use] = field(area, X87_TAGS);
    (0..8).fold(0, |tags, physical| {
        let value = X87_STACK + 16 * ((physical + 8 - top) % 8);
        let significand = u64::from_le_bytes(field(area, value));
        let tag = match u16::from_le_bytes(field(area, value + 8)) & 0x7fff {
            _ if in_use >> physical & 1 == 0 => empty,
            0 if significand == 0 => zero,
            1..0x7fff if significand >> 63 == 1 => valid,
            _ => special,
        };
        tags | tag << (2 * physical)
    })
}
