//! Seeded property tests of the format.
