//! Reading the attributes and the machine code of a compiled kernel, for tests.

use std::ops::Range;

use object::{Endianness, Object, ObjectSection, read::elf::ElfFile64};

use super::kernel::KernelKey;

/// A cubin with one entry point.
pub(crate) struct Cubin<'a> {
    file: ElfFile64<'a, Endianness>,
    entry_point: String,
    arch: u32,
}

fn read_u32(bytes: &[u8], offset: usize) -> usize {
    u32::from_le_bytes(*bytes[offset..].first_chunk().unwrap()) as usize
}

impl<'a> Cubin<'a> {
    pub fn parse(bytes: &'a [u8], kernel: &KernelKey, arch: u32) -> Self {
        Self { file: ElfFile64::parse(bytes).unwrap(), entry_point: kernel.entry_point().into_string().unwrap(), arch }
    }

    fn get_section(&self, name: &str) -> &'a [u8] {
        self.file.section_by_name(name).unwrap().data().unwrap()
    }

    /// Returns the payloads of the records of `attribute`, in the sections of the file and of the entry point.
    pub fn list_attributes(&self, attribute: u8) -> Vec<&'a [u8]> {
        const EIFMT_SVAL: u8 = 4;
        let mut payloads = Vec::new();
        for name in [".nv.info", &format!(".nv.info.{}", self.entry_point)] {
            let mut records = self.get_section(name);
            while let [format, record_attribute, low, high, ref rest @ ..] = *records {
                // In the format `EIFMT_SVAL`, a record's header ends with the length of its payload.
                let payload;
                (payload, records) =
                    rest.split_at(if format == EIFMT_SVAL { u16::from_le_bytes([low, high]).into() } else { 0 });
                payloads.extend((record_attribute == attribute).then_some(payload));
            }
        }
        payloads
    }

    pub fn get_block_size(&self) -> usize {
        const EIATTR_MAX_THREADS: u8 = 0x05;
        read_u32(self.list_attributes(EIATTR_MAX_THREADS)[0], 0)
    }

    pub fn get_registers_per_thread(&self) -> usize {
        const EIATTR_REGCOUNT: u8 = 0x2f;
        self.list_attributes(EIATTR_REGCOUNT).iter().map(|payload| read_u32(payload, 4)).max().unwrap()
    }

    /// Excludes the bytes that the driver reserves, with which the section begins from sm_90 on.
    pub fn get_static_shared_bytes(&self) -> usize {
        let section = self.file.section_by_name(&format!(".nv.shared.{}", self.entry_point));
        section.map_or(0, |section| section.size() as usize).saturating_sub(if self.arch >= 90 { 1024 } else { 0 })
    }

    /// Returns the index of the instruction that the `BRA` at `index` jumps to.
    fn get_branch_target(&self, index: usize, instruction: u128) -> usize {
        // Bits 34 to 81 are a signed offset in units of 4 bytes. From sm_90 on, bits 16 to 23 precede them.
        let high_bits = (instruction << 46).cast_signed() >> 80;
        let offset =
            if self.arch >= 90 { high_bits << 8 | (instruction >> 16 & 0xff).cast_signed() } else { high_bits };
        (index + 1).wrapping_add_signed(offset as isize / 4)
    }

    /// Returns the number of local-memory accesses in the main loop. That is the shortest loop with at least a third of
    /// the matrix instructions, or of the FMAs if there are none.
    pub fn count_main_loop_spills(&self) -> usize {
        const BRA_BRA_U: &[u128] = &[0x947, 0x547];
        const LDL_STL: &[u128] = &[0x983, 0x387];
        // HMMA, DMMA, IMMA, QMMA, HGMMA, IGMMA and QGMMA.
        const MMA: &[u128] = &[0x23c, 0x23f, 0x237, 0x27a, 0x9f0, 0x9f1, 0x9f3];
        const FFMA_DFMA: &[u128] = &[0x223, 0x22b];
        let text = self.get_section(&format!(".text.{}", self.entry_point));
        let code: Vec<u128> = text.as_chunks().0.iter().map(|&bytes| u128::from_le_bytes(bytes)).collect();
        let count_opcodes = |range: &Range<usize>, opcodes: &[u128]| {
            code[range.clone()].iter().filter(|&instruction| opcodes.contains(&(instruction & 0xfff))).count()
        };

        let all = 0..code.len();
        let products = if count_opcodes(&all, MMA) > 0 { MMA } else { FFMA_DFMA };
        let branches = all.clone().filter(|&index| BRA_BRA_U.contains(&(code[index] & 0xfff)));
        let loops =
            branches.map(|index| self.get_branch_target(index, code[index])..index).filter(|body| !body.is_empty());
        let main_loop = loops.filter(|body| 3 * count_opcodes(body, products) >= count_opcodes(&all, products));
        count_opcodes(&main_loop.min_by_key(Range::len).unwrap_or(all), LDL_STL)
    }
}
