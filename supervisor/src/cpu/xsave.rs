//! Moves an `xsave` area from the recording CPU's layout to this one's.

use trace_format::{Cpu, XsaveComponent};

/// The legacy region and the header, which lie alike on every CPU.
const FIXED_PART: usize = 576;
/// The header's word that says which components the area holds.
const XSTATE_BV: usize = 512;

#[derive(Clone)]
pub struct Relayout {
    /// For each component that both CPUs have: its offset there, and the component here.
    moves: Vec<(usize, XsaveComponent)>,
    components: u64,
    size: usize,
}

impl Relayout {
    pub fn new(recorded: &Cpu, here: &Cpu) -> Self {
        // Either CPU may be that of a trace, which is not trusted.
        let size = (here.xsave_size as usize).clamp(FIXED_PART, 1 << 16);
        let fits = |to: &&XsaveComponent| to.offset as usize + to.size as usize <= size;
        let moves = here.xsave_components.iter().filter(fits).filter_map(|to| {
            let from = recorded.xsave_components.iter().find(|from| from.bit == to.bit)?;
            Some((from.offset as usize, *to))
        });
        Self { moves: moves.collect(), components: recorded.xcr0 & here.xcr0, size }
    }

    /// `area` may lack trailing zeros. Components that this CPU lacks are dropped: the trace's
    /// needs say that the program did not know of them.
    pub fn apply(&self, area: &[u8]) -> Vec<u8> {
        let mut moved = vec![0; self.size];
        let mut copy = |from: usize, to: usize, size: usize| {
            let source = area.get(from..).unwrap_or_default();
            let size = size.min(source.len());
            moved[to..to + size].copy_from_slice(&source[..size]);
        };
        copy(0, 0, FIXED_PART);
        self.moves.iter().for_each(|(from, to)| copy(*from, to.offset as usize, to.size as usize));
        let held = moved[XSTATE_BV..].iter_mut().zip(self.components.to_le_bytes());
        held.for_each(|(byte, common)| *byte &= common);
        moved
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(components: &[(u8, u32, u32)]) -> Cpu {
        let list =
            components.iter().map(|&(bit, offset, size)| XsaveComponent { bit, offset, size });
        Cpu {
            vendor: [0; 12],
            features: Default::default(),
            xcr0: components.iter().fold(3, |bits, (bit, ..)| bits | 1 << bit),
            xsave_size: components.iter().map(|(_, offset, size)| offset + size).max().unwrap(),
            xsave_components: list.collect(),
        }
    }

    #[test]
    fn common_components_move_and_the_others_are_dropped() {
        let large = cpu(&[(2, 576, 256), (5, 1088, 64), (9, 2688, 8)]);
        let small = cpu(&[(2, 576, 256), (9, 2432, 8)]);
        let mut area = vec![0; 2689];
        [area[160], area[512], area[513], area[576], area[1088], area[2688]] =
            [1, 0x27, 2, 3, 4, 5];

        let mut expected = vec![0; 2440];
        [expected[160], expected[512], expected[513], expected[576], expected[2432]] =
            [1, 7, 2, 3, 5];
        assert_eq!(Relayout::new(&large, &small).apply(&area), expected);

        [area[512], area[1088]] = [7, 0];
        area.resize(2696, 0);
        assert_eq!(Relayout::new(&small, &large).apply(&expected), area);
    }
}
