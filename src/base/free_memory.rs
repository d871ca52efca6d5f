//! How much more memory this process can use before the kernel ends it: what its host and its cgroups have left.

use std::fs::read_to_string;
use std::path::Path;

/// Some memory, of which `free` bytes can still be had. File caches count as free.
#[derive(Debug, PartialEq)]
pub struct Allowance {
    pub owner: &'static str,
    pub total: u64,
    pub free: u64,
}

/// Where a version of cgroups keeps its numbers.
struct Hierarchy {
    /// As `/proc/self/cgroup` names it.
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    caches: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        caches: ["active_file", "inactive_file"],
    },
    Hierarchy {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        caches: ["total_active_file", "total_inactive_file"],
    },
];

/// The number after `name`, on the line that begins with it.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

impl Hierarchy {
    fn allowance(&self, directory: &Path) -> Option<Allowance> {
        let number = |file| read_to_string(directory.join(file)).ok()?.trim().parse::<u64>().ok();
        let (total, used) = (number(self.limit)?, number(self.usage)?);
        let stat = read_to_string(directory.join("memory.stat")).unwrap_or_default();
        let cached: u64 = self.caches.iter().filter_map(|name| field(&stat, name)).sum();
        Some(Allowance { owner: "cgroup", total, free: total.saturating_sub(used.saturating_sub(cached)) })
    }
}

/// All that can be learnt from the file system under `root`.
pub fn allowances(root: &Path) -> Vec<Allowance> {
    let read = |path| read_to_string(root.join(path)).unwrap_or_default();
    let meminfo = read("proc/meminfo");
    let host = field(&meminfo, "MemTotal:").zip(field(&meminfo, "MemAvailable:"));
    let mut found = Vec::from_iter(host.map(|(total, free)| Allowance {
        owner: "host",
        total: total << 10,
        free: free << 10,
    }));
    for line in read("proc/self/cgroup").lines() {
        let &[_, controllers, path] = &line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        for hierarchy in
            HIERARCHIES.iter().filter(|each| controllers.split(',').any(|name| name == each.controller))
        {
            let groups = Path::new(path.trim_start_matches('/')).ancestors();
            found.extend(
                groups.filter_map(|group| hierarchy.allowance(&root.join(hierarchy.mount).join(group))),
            );
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_and_every_enclosing_cgroup_with_a_limit_count() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("proc/meminfo", "MemTotal:       8 kB\nMemFree:  1 kB\nMemAvailable:   3 kB\n"),
            ("proc/self/cgroup", "4:cpu,memory:/old\n0::/job/task\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "700\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "800\n"),
            ("sys/fs/cgroup/job/task/memory.max", "max\n"),
            ("sys/fs/cgroup/job/task/memory.current", "500\n"),
            ("sys/fs/cgroup/job/memory.max", "1000\n"),
            ("sys/fs/cgroup/job/memory.current", "900\n"),
            ("sys/fs/cgroup/job/memory.stat", "anon 600\ninactive_file 200\nactive_file 100\n"),
        ] {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| std::fs::write(path, text))
                .unwrap();
        }
        let expected = [("host", 8192, 3072), ("cgroup", 700, 0), ("cgroup", 1000, 400)];
        assert_eq!(
            allowances(root.path()),
            expected.map(|(owner, total, free)| Allowance { owner, total, free })
        );
    }
}
