//! Any text is a limits file that can be started and reloaded, or gets a one-line error.

#![no_main]

use tower_weir::{Limits, LimitsConfig};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let started = text.parse::<LimitsConfig>().and_then(|config| {
        let limits = Limits::new(config.clone()).app_text("user", |_| None);
        let _layer = limits.layer()?;
        limits.warnings();
        limits.reload(config)
    });
    if let Err(error) = started {
        assert_eq!(error.to_string().lines().count(), 1);
    }
});
