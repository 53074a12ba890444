//! The fuzz targets' properties, on their seeds and on a fixed series of mutations of them.

use std::path::Path;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use toolgate::harness::fuzz::TARGETS;

#[test]
fn every_property_holds_on_its_seeds_and_near_them() {
    for (name, property) in TARGETS {
        let files = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("fuzz/seeds")
            .join(name)
            .read_dir()
            .unwrap();
        let mut seeds: Vec<_> = files
            .map(|file| std::fs::read(file.unwrap().path()).unwrap())
            .collect();
        seeds.sort();
        for seed in &seeds {
            property(seed);
        }

        // Each edit replaces a few bytes with a few others from the same seed.
        let edits = prop::collection::vec(
            (any::<Index>(), 0..4_usize, any::<Index>(), 0..6_usize),
            1..4,
        );
        let config = Config {
            cases: 400,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let outcome = TestRunner::new(config).run(&(select(seeds), edits), |(seed, edits)| {
            let mut data = seed.clone();
            for (at, removed, from, inserted) in edits {
                let at = at.index(data.len() + 1);
                let end = data.len().min(at + removed);
                let replacement = seed[from.index(seed.len())..].iter().take(inserted);
                data.splice(at..end, replacement.copied());
            }
            property(&data);
            Ok(())
        });
        assert!(outcome.is_ok(), "{name}: {outcome:?}");
    }
}
