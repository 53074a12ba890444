//! Installs PostgreSQL and pgvector from conda-forge.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use rattler::install::Installer;
use rattler::package_cache::PackageCache;
use rattler_conda_types::{
    Channel, ChannelConfig, GenericVirtualPackage, MatchSpec, ParseStrictness, Subdir,
};
use rattler_repodata_gateway::Gateway;
use rattler_solve::{SolverImpl, SolverTask, resolvo};
use rattler_virtual_packages::{VirtualPackage, VirtualPackageOverrides};

use super::INSTALLED_MARK;

const DEADLINE: Duration = Duration::from_secs(30 * 60);

pub async fn install(major: u32, prefix: &Path) -> anyhow::Result<()> {
    let cache = prefix.parent().context("the cache folder has no parent")?;
    fs::create_dir_all(cache).with_context(|| format!("cannot create {}", cache.display()))?;
    let lock = File::create(cache.join("install.lock"))
        .with_context(|| format!("cannot write to {}", cache.display()))?;
    tracing::info!(
        "installing PostgreSQL {major} into {}; this happens once",
        prefix.display()
    );
    let _lock = lock_exclusive(lock).await?;
    if prefix.join(INSTALLED_MARK).exists() {
        return Ok(());
    }

    let downloads = cache.join("downloads");
    let started = Instant::now();
    let show_progress = async {
        while started.elapsed() < DEADLINE {
            tokio::time::sleep(Duration::from_secs(3)).await;
            let megabytes = size_of_tree(&downloads) >> 20;
            let seconds = started.elapsed().as_secs();
            tracing::info!(
                "installing PostgreSQL: {megabytes} MB fetched and unpacked after {seconds} s"
            );
        }
    };
    tokio::select! {
        outcome = fetch(major, prefix, &downloads) => outcome?,
        () = show_progress => anyhow::bail!("it took more than 30 minutes"),
    }
    File::create(prefix.join(INSTALLED_MARK))?;
    let _ = fs::remove_dir_all(downloads);
    tracing::info!(
        "installed PostgreSQL {major} in {} s",
        started.elapsed().as_secs()
    );
    Ok(())
}

/// Waits for another process that is installing. The lock lasts until the returned file is dropped.
async fn lock_exclusive(file: File) -> anyhow::Result<File> {
    tokio::task::spawn_blocking(move || {
        file.lock()?;
        Ok(file)
    })
    .await?
}

async fn fetch(major: u32, prefix: &Path, downloads: &Path) -> anyhow::Result<()> {
    let platform = Subdir::current().context("conda-forge has no builds for this platform")?;
    let channel = Channel::from_str(
        "conda-forge",
        &ChannelConfig::default_with_root_dir(downloads.to_owned()),
    )?;
    let specs = vec![
        MatchSpec::from_str(&format!("postgresql {major}.*"), ParseStrictness::Lenient)?,
        MatchSpec::from_str("pgvector >=0.8", ParseStrictness::Lenient)?,
    ];
    let client = reqwest::Client::builder()
        .user_agent(crate::http::USER_AGENT)
        .no_gzip()
        .connect_timeout(Duration::from_secs(10))
        .read_timeout(Duration::from_secs(120))
        .build()?;

    let gateway = Gateway::builder()
        .with_client(client.clone())
        .with_cache_dir(downloads.join("index"))
        .finish();
    let index = gateway
        .query([channel], [platform, Subdir::NoArch], specs.clone())
        .recursive(true)
        .await?;
    let system = VirtualPackage::detect(&VirtualPackageOverrides::default(), None)?;
    let virtual_packages = system
        .into_iter()
        .map(GenericVirtualPackage::from)
        .collect();
    let task = SolverTask {
        specs,
        virtual_packages,
        ..SolverTask::from_iter(&index.repodata)
    };
    let packages = resolvo::Solver.solve(task)?.records;

    let sizes = packages
        .iter()
        .filter_map(|package| package.package_record.size);
    let megabytes = sizes.sum::<u64>() >> 20;
    tracing::info!("downloading {} packages, {megabytes} MB", packages.len());
    Installer::new()
        .with_download_client(client)
        .with_target_platform(platform)
        .with_package_cache(PackageCache::new(downloads.join("packages")))
        .install(prefix, packages)
        .await?;
    Ok(())
}

fn size_of_tree(path: &Path) -> u64 {
    let Ok(entries) = fs::read_dir(path) else {
        return 0;
    };
    let mut size = 0;
    for entry in entries.flatten() {
        let Ok(metadata) = entry.metadata() else {
            continue;
        };
        if metadata.is_dir() {
            size += size_of_tree(&entry.path());
        } else {
            size += metadata.len();
        }
    }
    size
}
