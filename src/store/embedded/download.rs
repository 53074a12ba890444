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
    let _lock = tokio::task::spawn_blocking(move || lock.lock().map(|()| lock)).await??;
    if prefix.join(INSTALLED_MARK).exists() {
        return Ok(());
    }

    let downloads = cache.join("downloads");
    let started = Instant::now();
    let show_progress = async {
        while started.elapsed() < DEADLINE {
            tokio::time::sleep(Duration::from_secs(3)).await;
            let (megabytes, seconds) =
                (size_of_tree(&downloads) >> 20, started.elapsed().as_secs());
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
    drop(fs::remove_dir_all(downloads));
    tracing::info!(
        "installed PostgreSQL {major} in {} s",
        started.elapsed().as_secs()
    );
    Ok(())
}

async fn fetch(major: u32, prefix: &Path, downloads: &Path) -> anyhow::Result<()> {
    let platform = Subdir::current().context("conda-forge has no builds for this platform")?;
    let channel = Channel::from_str(
        "conda-forge",
        &ChannelConfig::default_with_root_dir(downloads.to_owned()),
    )?;
    let specs = [&*format!("postgresql {major}.*"), "pgvector >=0.8"]
        .map(|spec| MatchSpec::from_str(spec, ParseStrictness::Lenient));
    let specs = specs.into_iter().collect::<Result<Vec<_>, _>>()?;
    let client = reqwest::Client::builder()
        .user_agent(crate::http::USER_AGENT)
        .no_gzip();
    let client = client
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
    let packages = resolvo::Solver
        .solve(SolverTask {
            specs,
            virtual_packages,
            ..SolverTask::from_iter(&index.repodata)
        })?
        .records;

    let megabytes = packages
        .iter()
        .filter_map(|package| package.package_record.size)
        .sum::<u64>()
        >> 20;
    tracing::info!("downloading {} packages, {megabytes} MB", packages.len());
    let installer = Installer::new()
        .with_download_client(client)
        .with_target_platform(platform);
    installer
        .with_package_cache(PackageCache::new(downloads.join("packages")))
        .install(prefix, packages)
        .await?;
    Ok(())
}

fn size_of_tree(path: &Path) -> u64 {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    let sizes = entries.filter_map(|entry| {
        let metadata = entry.metadata().ok()?;
        Some(if metadata.is_dir() {
            size_of_tree(&entry.path())
        } else {
            metadata.len()
        })
    });
    sizes.sum()
}
