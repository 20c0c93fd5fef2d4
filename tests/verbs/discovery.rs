//! Which ports become devices, and their properties. The expectations are what NCCL's own IB
//! transport reports, since topology files and tuning depend on them.

use nccl_plugin_host::Options;
use testkit::mock::{Device, Host, Link, Port};
use testkit::rig::{Rig, infiniband, with_each};
use testkit::{Case, Settings, case, cases};

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        properties_describe_the_port,
        devices_are_in_pci_order,
        pci_order_can_be_turned_off,
        functions_of_one_card_share_its_path,
        virtual_functions_fold_into_their_card,
        virtual_functions_can_stay_apart,
        each_active_port_is_a_device,
        a_filter_can_name_a_port,
        a_filter_gives_rails_and_planes,
        at_most_32_devices => assert_eq!(Rig::start(&numbered(40), &[]).names().len(), 32),
        a_device_that_cannot_be_opened_is_skipped,
        the_speed_query_wins => assert_eq!(speeds(&bonded(), &[]), [400_000; 2]),
        the_speed_query_can_be_turned_off =>
            assert_eq!(speeds(&bonded(), &[("NCCL_IB_QUERY_PORT_SPEED", "0")]), [200_000; 2]),
        every_speed_and_width_is_decoded,
    ];
    let filters: [(&str, &[&str]); 11] = [
        ("", &["mlx5_0", "mlx5_1", "mlx5_10", "bnxt_re0"]),
        ("mlx5", &["mlx5_0", "mlx5_1", "mlx5_10"]),
        ("mlx5_1", &["mlx5_1", "mlx5_10"]),
        ("=mlx5_1", &["mlx5_1"]),
        ("^mlx5_1", &["mlx5_0", "bnxt_re0"]),
        ("^=mlx5_1", &["mlx5_0", "mlx5_10", "bnxt_re0"]),
        ("bnxt,mlx5_0", &["mlx5_0", "bnxt_re0"]),
        ("=mlx5_0:1,mlx5_1:2", &["mlx5_0"]),
        ("^mlx5_0:2,bnxt:1", &["mlx5_0", "mlx5_1", "mlx5_10"]),
        ("mlx5_0:", &["mlx5_0"]),
        (",mlx5_0,,bnxt,", &["mlx5_0", "bnxt_re0"]),
    ];
    for (filter, expected) in filters {
        all.push(case(format!("filter[{filter}]"), move || {
            let host = named(&["mlx5_0", "mlx5_1", "mlx5_10", "bnxt_re0"]);
            let rig = Rig::start(&host, &[("NCCL_IB_HCA", filter)]);
            assert_eq!(rig.names(), expected);
        }));
    }
    all
}

fn named(names: &[&str]) -> Host {
    let numbered = names.iter().zip(1..);
    Host::new(numbered.map(|(name, number)| Device::infiniband(name, number)))
}

fn numbered(count: u8) -> Host {
    Host::new((0..count).map(|i| Device::infiniband(&format!("mlx5_{i}"), i + 1)))
}

fn on_buses(bus_ids: &[Option<&str>]) -> Host {
    let mut host = numbered(bus_ids.len() as u8);
    for (device, bus_id) in host.devices.iter_mut().zip(bus_ids) {
        device.pci = bus_id.map(String::from);
    }
    host
}

/// The last component of each device's PCI path, and its port.
fn places(host: &Host, settings: Settings) -> Vec<String> {
    let devices = Rig::start(host, settings).devices();
    let place = |device: nccl_plugin_host::Properties| {
        let path = device.pci_path.unwrap();
        format!("{} port {}", path.rsplit('/').next().unwrap(), device.port)
    };
    devices.into_iter().map(place).collect()
}

fn speeds(host: &Host, settings: Settings) -> Vec<i32> {
    let devices = Rig::start(host, settings).devices();
    devices.iter().map(|device| device.speed).collect()
}

fn properties_describe_the_port() {
    let host = Host::new([Device::infiniband("mlx5_0", 1), Device::roce("mlx5_1", 2)]);
    let rig = Rig::start(&host, &[]);
    let sysfs = std::fs::canonicalize(std::env::var("SYSFS_PATH").unwrap()).unwrap();
    assert_eq!(rig.names(), ["mlx5_0", "mlx5_1"]);
    for ((found, device), index) in rig.devices().into_iter().zip(&host.devices).zip(0..) {
        let bus_id = device.pci.as_ref().unwrap();
        let path = sysfs.join("devices/pci0000:00").join(bus_id);
        assert_eq!(found.pci_path.as_deref(), path.to_str());
        assert_eq!(found.guid, device.system_guid.to_be());
        assert_eq!((found.speed, found.port), (200_000, 1));
        assert_eq!(found.max_recvs, 8);
        assert!(found.max_comms > 0);
        assert_eq!(found.members, Some(vec![index]));
        assert_eq!((found.rail_id, found.plane_id), (Some(-1), Some(-1)));
    }
}

fn scattered() -> Host {
    on_buses(&[
        Some("0001:03:00.0"),
        None,
        Some("0000:c1:00.0"),
        Some("0000:1a:00.0"),
    ])
}

fn devices_are_in_pci_order() {
    let rig = Rig::start(&scattered(), &[]);
    assert_eq!(rig.names(), ["mlx5_3", "mlx5_2", "mlx5_0", "mlx5_1"]);
    assert_eq!(rig.devices()[3].pci_path, None);
}

fn pci_order_can_be_turned_off() {
    let rig = Rig::start(&scattered(), &[("NCCL_IB_DEVICE_PCI_ORDER", "0")]);
    assert_eq!(rig.names(), ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"]);
}

fn functions_of_one_card_share_its_path() {
    let host = on_buses(&["0000:3b:00.0", "0000:3b:00.1", "0000:5e:00.1"].map(Some));
    let expected = [
        "0000:3b:00.0 port 1",
        "0000:3b:00.0 port 2",
        "0000:5e:00.0 port 1",
    ];
    assert_eq!(places(&host, &[]), expected);
}

fn virtual_functions() -> Host {
    on_buses(&["0000:3b:00.2", "0000:3b:01.3"].map(Some))
}

fn virtual_functions_fold_into_their_card() {
    let expected = ["0000:3b:00.0 port 1", "0000:3b:00.0 port 2"];
    assert_eq!(places(&virtual_functions(), &[]), expected);
}

fn virtual_functions_can_stay_apart() {
    let found = places(&virtual_functions(), &[("NCCL_IB_MERGE_VFS", "0")]);
    assert_eq!(found, ["0000:3b:00.0 port 1", "0000:3b:01.0 port 1"]);
}

fn dual_port() -> Device {
    Device {
        ports: vec![Port::infiniband(11), Port::infiniband(12)],
        ..Device::infiniband("mlx4_0", 9)
    }
}

fn each_active_port_is_a_device() {
    let mut host = numbered(4);
    for (device, state) in host.devices.iter_mut().zip([1, 2, 3]) {
        device.ports[0].state = state;
    }
    host.devices[3].ports[0].link = Link::Unspecified;
    host.devices.push(dual_port());
    let rig = Rig::start(&host, &[]);
    let [first, second] = &rig.devices()[..] else {
        panic!("found {:?}", rig.names());
    };
    assert!(first.name.starts_with("mlx4_0") && second.name.starts_with("mlx4_0"));
    assert_ne!(first.port, second.port);
    rig.link().exercise();
    let queue_pairs = rig.queue_pairs("mlx4_0");
    for port in [1, 2] {
        assert!(queue_pairs.iter().any(|qp| qp.number("port") == port));
    }
}

fn a_filter_can_name_a_port() {
    let rig = Rig::start(&Host::new([dual_port()]), &[("NCCL_IB_HCA", "mlx4_0:2")]);
    assert_eq!(rig.names(), ["mlx4_0"]);
    assert_eq!(rig.devices()[0].port, 2);
    rig.link().exercise();
    rig.assert_queue_pairs("mlx4_0", &[("port", 2), ("dlid", 12)]);
}

fn a_filter_gives_rails_and_planes() {
    let filter = "=mlx5_0:1:0:3,mlx5_1::5,mlx5_2:::2,mlx5_3";
    let devices = Rig::start(&numbered(4), &[("NCCL_IB_HCA", filter)]).devices();
    let found = devices.iter().filter_map(|d| d.rail_id.zip(d.plane_id));
    let expected = [(0, 3), (5, -1), (-1, 2), (-1, -1)];
    assert_eq!(found.collect::<Vec<_>>(), expected);
}

fn a_device_that_cannot_be_opened_is_skipped() {
    let mut rig = Rig::prepare(&numbered(3), &[]);
    rig.fabric.fail("open_device", 1, 1, libc::EACCES);
    rig.init(Options::default()).unwrap();
    assert_eq!(rig.names(), ["mlx5_0", "mlx5_2"]);
}

fn bonded() -> Host {
    with_each(infiniband(), |device| device.ports[0].rate = 4000)
}

fn every_speed_and_width_is_decoded() {
    let table = [
        (1, 1, 2_500),
        (2, 2, 20_000),
        (4, 4, 80_000),
        (8, 8, 120_000),
        (2, 16, 56_000),
        (2, 32, 100_000),
        (16, 64, 100_000),
        (2, 128, 400_000),
        (2, 256, 800_000),
    ];
    let mut host = numbered(table.len() as u8);
    for (device, (width, speed, _)) in host.devices.iter_mut().zip(table) {
        (device.ports[0].width, device.ports[0].speed) = (width, speed);
    }
    assert_eq!(speeds(&host, &[]), table.map(|row| row.2));
}
