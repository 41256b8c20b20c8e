// The instructions for each combination of device and receiver type.

export const DEVICE_LABELS = { iphone: "iPhone", watch: "Apple Watch", android: "Android phone" };

/** The keys are the configuration's table names. */
export const RECEIVER_LABELS = {
  home_assistant_scanners: "ESPHome or Shelly proxies",
  espresense: "ESPresense",
  openmqttgateway: "OpenMQTTGateway",
  theengs: "Theengs", // shares the table of OpenMQTTGateway, but needs other settings
  serial: "ZigBee rig",
  readings: "My own, by JSON",
};

const SHELLY_STEP = "A Shelly's scanner is off by default. In Home Assistant, set Bluetooth scanner mode in each Shelly's options.";
const RANDOM_ADDRESS_STEP = 'Publish {"randommacs":true,"save":true} to home/<gateway>/commands/MQTTtoBT/config for each gateway, or it ignores phones.';
const TRANSMITTER_STEPS = [
  "In the Home Assistant app on the phone, open Settings, Companion app, Manage sensors, BLE Transmitter.",
  "Enable the sensor and its transmitter, and let the app run in the background.",
];
const PAIRING_STEP = "Pair it with a spare ESP32 that runs IRK Capture, which then shows its key (IRK).";

const DEVICE_HINTS = {
  iphone: ["Check that Bluetooth is on, and unlock the phone."],
  watch: ["Wake the watch. Some watches send nothing while their screen is off."],
  android: ["Check that the BLE Transmitter sensor says Transmitting, and that battery saving does not stop the app."],
};
const RECEIVER_HINTS = {
  home_assistant_scanners: [SHELLY_STEP, "Check that the blepos integration is added in Home Assistant."],
  espresense: ["Check that the device is listed on a node's own web page, under the same id."],
  openmqttgateway: ["By default a gateway scans for 10 s in every 65, so wait for a minute."],
};

function listKeychainSteps(device) {
  return [
    `On the ${DEVICE_LABELS[device]}, find the Bluetooth address under Settings, General, About.`,
    "On a Mac with the same Apple Account, open Keychain Access and search for Bluetooth. Open the item with that address, "
      + "tick Show password, and copy the value of Remote IRK.",
  ];
}

/**
 * Returns the `steps` for `device` and `receiver`, an optional `alternative`, and the `identifier` that the user must
 * supply: "irk", "beacon", "enrolled" or "address".
 */
export function getInstructions(device, receiver) {
  const receiverSteps = { home_assistant_scanners: [SHELLY_STEP], openmqttgateway: [RANDOM_ADDRESS_STEP] }[receiver] ?? [];
  if (device === "android") {
    // The rig's reports carry no payload, and so no iBeacon id.
    if (receiver === "serial") return { identifier: "irk", steps: [...TRANSMITTER_STEPS, `The rig sees only the phone's changing address. ${PAIRING_STEP}`] };
    return { identifier: "beacon", steps: [...receiverSteps, ...TRANSMITTER_STEPS, "Hold the phone near a receiver and tap its id below, or copy the sensor's id."] };
  }
  if (receiver === "espresense") {
    const pairingStep = device === "watch"
      ? "On the watch, open Settings, Bluetooth, and pair with ESPresense. If it is not listed, connect to it from a Bluetooth terminal app on the watch."
      : "On the iPhone, open Settings, Bluetooth, and pair with ESPresense.";
    return {
      identifier: "enrolled",
      steps: ["Open one node's own web page, press Enroll, and choose an id.", pairingStep, "The nodes share its key. Tap its id below, or type it."],
    };
  }
  const alternative = `No Mac? ${PAIRING_STEP}`;
  if (receiver === "theengs") {
    const identityStep = "Add that address and key to identities in each Theengs gateway's settings, and restart it.";
    return { identifier: "address", steps: [...listKeychainSteps(device), identityStep], alternative };
  }
  return { identifier: "irk", steps: [...receiverSteps, ...listKeychainSteps(device)], alternative };
}

/** Returns what to check while `device` is not being received. */
export const listHints = (device, receiver) => ["Hold it near a receiver.", ...DEVICE_HINTS[device], ...RECEIVER_HINTS[receiver] ?? []];
