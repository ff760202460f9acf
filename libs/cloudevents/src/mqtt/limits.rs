//! Keeps an event that is too large off the connection. It would end the connection, which every work shares.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rumqttc::v5::mqttbytes::v5::{DisconnectReasonCode, Publish};
use rumqttc::v5::{ConnectionError, Request, StateError, mqttbytes};

use crate::EventTooLarge;

/// MQTT's reason code. Mosquitto puts it in an acknowledgement, where the standard does not allow it.
const PACKET_TOO_LARGE: u8 = 0x95;

pub(super) fn check_packet(mut packet: Publish, max_bytes: u32) -> Result<(), EventTooLarge> {
    let mut properties = packet.properties.iter().flat_map(|properties| &properties.user_properties);
    if properties.any(|(_, value)| value.len() > usize::from(u16::MAX)) {
        return Err(EventTooLarge("its metadata is over the 64 KiB that MQTT allows".to_owned()));
    }
    // The id is assigned later, and counts only once it is set.
    packet.pkid = 1;
    match packet.size() {
        size if size > max_bytes as usize => Err(EventTooLarge(format!(
            "its packet has {size} bytes, and the MQTT broker's limit is {max_bytes}"
        ))),
        _ => Ok(()),
    }
}

/// The smallest payload that is known to be over a limit which the broker does not announce, such as Mosquitto's
/// `message_size_limit`. It is 0 while there is none.
#[derive(Clone, Default)]
pub(crate) struct RefusedPayload(Arc<AtomicUsize>);

impl RefusedPayload {
    pub(super) fn check(&self, bytes: usize) -> Result<(), EventTooLarge> {
        if (1..=bytes).contains(&self.0.load(Relaxed)) {
            return Err(EventTooLarge(format!("the MQTT broker refuses a payload of {bytes} bytes")));
        }
        Ok(())
    }

    /// Takes the error that has ended a connection, and returns the one to report. A refusal does not say which of the
    /// `unacknowledged` packets it means, but the largest is surely over the limit. After any other error the broker
    /// may have restarted with another limit.
    pub(super) fn learn_from<'a>(
        &self,
        error: anyhow::Error,
        unacknowledged: impl IntoIterator<Item = &'a Request>,
    ) -> anyhow::Error {
        let Some(ConnectionError::MqttState(
            StateError::Deserialization(mqttbytes::Error::InvalidConnectReturnCode(PACKET_TOO_LARGE))
            | StateError::ServerDisconnect { reason_code: DisconnectReasonCode::PacketTooLarge, .. },
        )) = error.downcast_ref()
        else {
            self.0.store(0, Relaxed);
            return error;
        };
        let sizes = unacknowledged.into_iter().filter_map(|request| match request {
            Request::Publish(packet) => Some(packet.payload.len()),
            _ => None,
        });
        self.0.store(sizes.max().unwrap_or_default(), Relaxed);
        anyhow::anyhow!("the MQTT broker has refused an event as too large")
    }
}
