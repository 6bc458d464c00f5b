<?xml version="1.0" encoding="UTF-8"?>
<!-- For a camera driver on Fast DDS 2 or 3. It leaves the network settings alone. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <!-- One image exceeds the default 512 kB, and overwrites earlier messages. -->
    <transport_descriptor>
      <transport_id>large_image_shm</transport_id>
      <type>SHM</type>
      <segment_size>33554432</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="hrldet" is_default_profile="true">
    <rtps>
      <userTransports>
        <transport_id>large_image_shm</transport_id>
      </userTransports>
    </rtps>
  </participant>
</profiles>
