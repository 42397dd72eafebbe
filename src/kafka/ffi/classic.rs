//! librdkafka's old way to describe a group, which leaves its members' assignments as bytes.

use std::{ffi::c_int, ptr, time::Duration};

use rdkafka::bindings as c;

use super::{
    Handle, c_string, check, handle::millis, items, rd_kafka_list_groups, results::state, text,
};
use crate::{
    kafka::Error,
    model::{GroupMember, GroupState, Protocol},
};

#[derive(Debug)]
pub struct ClassicGroup {
    pub id: String,
    pub state: GroupState,
    /// `consumer`, or empty, for a consumer group.
    pub protocol_type: String,
    pub assignor: String,
    /// Each with its assignment, and without partitions or an instance id.
    pub members: Vec<(GroupMember, Vec<u8>)>,
}

impl Handle {
    /// Blocks, and asks every broker for its list. Leaves out groups that could not be described.
    pub fn classic_groups(
        &self,
        only: Option<&str>,
        time_limit: Duration,
    ) -> Result<Vec<ClassicGroup>, Error> {
        let only = only.map(c_string).transpose()?;
        let mut list = ptr::null();
        let only = only.as_ref().map_or(ptr::null(), |name| name.as_ptr());
        // SAFETY: a list that is set, whole or partial, is ours, and its count describes its array.
        unsafe {
            let code = rd_kafka_list_groups(self.ptr(), only, &mut list, millis(time_limit));
            if list.is_null() {
                return check(code).map(|()| Vec::new());
            }
            let groups = (0..(*list).group_cnt as usize).map(|at| read((*list).groups.add(at)));
            let groups = groups.flatten().collect();
            c::rd_kafka_group_list_destroy(list);
            Ok(groups)
        }
    }
}

/// # Safety
/// `group` is valid.
unsafe fn read(group: *const c::rd_kafka_group_info) -> Result<ClassicGroup, Error> {
    // SAFETY: a valid group owns its texts and members, and each size describes its array.
    unsafe {
        check((&raw const (*group).err).cast::<c_int>().read())?;
        let member = |info: &c::rd_kafka_group_member_info| {
            let member = GroupMember {
                id: text(info.member_id).into(),
                client_id: text(info.client_id).into(),
                host: text(info.client_host).into(),
                ..GroupMember::default()
            };
            let size = info.member_assignment_size as usize;
            (
                member,
                items(info.member_assignment.cast::<u8>(), size).to_vec(),
            )
        };
        let members = items((*group).members, (*group).member_cnt as usize);
        let code = c::rd_kafka_consumer_group_state_code((*group).state);
        Ok(ClassicGroup {
            id: text((*group).group).into(),
            state: state(code, Protocol::Classic),
            protocol_type: text((*group).protocol_type).into(),
            assignor: text((*group).protocol).into(),
            members: members.iter().map(member).collect(),
        })
    }
}
