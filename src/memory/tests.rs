use super::copy_in;

#[test]
fn a_polled_copy_fills_its_bytes_and_no_others_at_any_alignment() {
    let bytes: Vec<u8> = (0..400).map(|index| (index % 255) as u8 + 1).collect();
    for offset in 0..=128 {
        for len in 0..=bytes.len() {
            let (mut buffer, mut expected) = ([0u8; 600], [0u8; 600]);
            expected[offset..][..len].copy_from_slice(&bytes[..len]);
            let address = buffer.as_mut_ptr() as u64 + offset as u64;
            // SAFETY: the bytes fit into the buffer from that offset on.
            unsafe { copy_in(address, &bytes[..len], true) };
            assert_eq!(buffer, expected, "{len} bytes at {offset}");
        }
    }
}
